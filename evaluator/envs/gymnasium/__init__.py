"""Every Gymnasium task but Minigrid's: classic control, toy text, Box2D, MuJoCo, Atari and plugins' tasks."""
