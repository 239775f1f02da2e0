"""The five classic-control tasks. Each step updates the state and the observation, and returns (reward, terminated).

They equal Gymnasium bit for bit, so every sum keeps its order and every value its precision. `two` is the constant 2,
hidden from the compiler, which would replace a power by a product that sometimes rounds differently.
"""

import math
from typing import Any

import numpy as np

from gridarena.evaluator.kernels.jit import compile_inline

_Vector4 = tuple[float, float, float, float]


@compile_inline
def step_cart_pole(
    state: np.ndarray, observation: np.ndarray, action: float, sutton_barto_reward: bool
) -> tuple[float, bool]:
    x, velocity, angle, angular_velocity = state[0], state[1], state[2], state[3]
    pole_mass, total_mass, half_length, dt = 0.1, 0.1 + 1.0, 0.5, 0.02
    pole_moment, cosine, sine = pole_mass * half_length, math.cos(angle), math.sin(angle)
    force = ((10.0 if action == 1 else -10.0) + pole_moment * (angular_velocity * angular_velocity) * sine) / total_mass
    angular_acceleration = (9.8 * sine - cosine * force) / (
        half_length * (4.0 / 3.0 - pole_mass * (cosine * cosine) / total_mass)
    )
    acceleration = force - pole_moment * angular_acceleration * cosine / total_mass
    state[0], state[1] = x + dt * velocity, velocity + dt * acceleration
    state[2], state[3] = angle + dt * angular_velocity, angular_velocity + dt * angular_acceleration
    for index in range(4):
        observation[index] = state[index]
    terminated = abs(state[0]) > 2.4 or abs(state[2]) > 12 * 2 * math.pi / 360
    return ((-1.0 if terminated else 0.0) if sutton_barto_reward else 1.0), terminated


@compile_inline
def step_pendulum(
    state: np.ndarray, observation: np.ndarray, action: float, gravity: float, two: float
) -> tuple[float, bool]:
    angle, angular_velocity, torque = state[0], state[1], np.float32(_clip(action, 2.0))
    normalized_angle = (angle + math.pi) % (2 * math.pi) - math.pi
    cost = normalized_angle**two + 0.1 * angular_velocity**two + np.float32(0.001) * torque ** np.float32(two)
    angular_velocity = _clip(
        angular_velocity + (3 * gravity / 2.0 * math.sin(angle) + np.float32(3.0) * torque) * 0.05, 8.0
    )
    state[0], state[1] = angle + angular_velocity * 0.05, angular_velocity
    observation[0], observation[1], observation[2] = math.cos(state[0]), math.sin(state[0]), angular_velocity
    return -cost, False


@compile_inline
def step_mountain_car(
    state: np.ndarray, observation: np.ndarray, action: float, goal_velocity: float
) -> tuple[float, bool]:
    acceleration = (action - 1) * 0.001 + math.cos(3 * state[0]) * -0.0025
    position, velocity = _move_car(state[0], state[1] + acceleration, np.float64)
    state[0], state[1], observation[0], observation[1] = position, velocity, position, velocity
    return -1.0, position >= 0.5 and velocity >= goal_velocity


@compile_inline
def step_continuous_car(
    state: np.ndarray, observation: np.ndarray, action: float, goal_velocity: float, two: float
) -> tuple[float, bool]:
    """Gymnasium computes the first step in float64 and the others in float32. `state[2]` is 1 after the first."""
    if state[2]:
        terminated = _accelerate_car(state, observation, action, goal_velocity, np.float32)
    else:
        terminated = _accelerate_car(state, observation, action, goal_velocity, np.float64)
    state[0], state[1], state[2] = observation[0], observation[1], 1
    return (100.0 if terminated else 0.0) - action**two * 0.1, terminated


@compile_inline
def step_acrobot(state: np.ndarray, observation: np.ndarray, action: float, two: float) -> tuple[float, bool]:
    """One step of the fourth-order Runge-Kutta method."""
    start, torque, dt = (state[0], state[1], state[2], state[3]), action - 1, 0.2
    k1 = _compute_acrobot_derivatives(start, torque, two)
    k2 = _compute_acrobot_derivatives(_add_scaled(start, dt / 2.0, k1), torque, two)
    k3 = _compute_acrobot_derivatives(_add_scaled(start, dt / 2.0, k2), torque, two)
    k4 = _compute_acrobot_derivatives(_add_scaled(start, dt, k3), torque, two)
    end = _add_scaled(start, dt / 6.0, _add_scaled(_add_scaled(_add_scaled(k1, 2.0, k2), 2.0, k3), 1.0, k4))
    state[0], state[1] = _wrap_angle(end[0]), _wrap_angle(end[1])
    state[2], state[3] = _clip(end[2], 4 * math.pi), _clip(end[3], 9 * math.pi)
    for link in range(2):
        observation[2 * link], observation[2 * link + 1] = math.cos(state[link]), math.sin(state[link])
        observation[4 + link] = state[2 + link]
    terminated = -math.cos(state[0]) - math.cos(state[1] + state[0]) > 1.0
    return (0.0 if terminated else -1.0), terminated


@compile_inline
def _compute_acrobot_derivatives(state: _Vector4, torque: float, two: float) -> _Vector4:
    theta1, theta2, dtheta1, dtheta2 = state
    cosine, sine = math.cos(theta2), math.sin(theta2)
    inertia, coupling = 0.25 + (1.25 + cosine) + 1.0 + 1.0, 0.25 + 0.5 * cosine + 1.0
    phi2 = 0.5 * 9.8 * math.cos(theta1 + theta2 - math.pi / 2.0)
    coriolis = -0.5 * dtheta2**two * sine - dtheta2 * dtheta1 * sine
    phi1 = coriolis + 1.5 * 9.8 * math.cos(theta1 - math.pi / 2) + phi2
    net_torque = torque + coupling / inertia * phi1 - 0.5 * dtheta1**two * sine - phi2
    ddtheta2 = net_torque / (1.25 - coupling**two / inertia)
    return dtheta1, dtheta2, -(coupling * ddtheta2 + phi1) / inertia, ddtheta2


@compile_inline
def _accelerate_car(
    state: np.ndarray, observation: np.ndarray, action: float, goal_velocity: float, float_type: Any
) -> bool:
    slope = 0.0025 * math.cos(np.float64(float_type(3) * float_type(state[0])))
    acceleration = np.float32(_clip(action, 1.0)) * np.float32(0.0015) - np.float32(slope)
    position, velocity = _move_car(float_type(state[0]), float_type(state[1]) + acceleration, float_type)
    observation[0], observation[1] = position, velocity
    return position >= float_type(0.45) and velocity >= float_type(goal_velocity)


@compile_inline
def _move_car(position: float, velocity: float, float_type: Any) -> tuple[float, float]:
    """Return a mountain car's next position and velocity, computed in `float_type`."""
    velocity = _clip(velocity, float_type(0.07))
    position = min(max(position + velocity, float_type(-1.2)), float_type(0.6))
    return position, float_type(0) if position == float_type(-1.2) and velocity < 0 else velocity


@compile_inline
def _add_scaled(start: _Vector4, factor: float, delta: _Vector4) -> _Vector4:
    return (
        start[0] + factor * delta[0],
        start[1] + factor * delta[1],
        start[2] + factor * delta[2],
        start[3] + factor * delta[3],
    )


@compile_inline
def _wrap_angle(angle: float) -> float:
    while angle > math.pi:
        angle -= 2 * math.pi
    while angle < -math.pi:
        angle += 2 * math.pi
    return angle


@compile_inline
def _clip(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)
