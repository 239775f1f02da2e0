"""Loads the installed plugins and collects the specs that they register. A broken plugin is named and excluded."""

import logging
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache, cached_property
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from gridarena.plugins import hooks
from gridarena.plugins.errors import OptionError, suggest_name
from gridarena.plugins.hooks import AgentSpec, EnvironmentSpec, MetricSpec, ScoredSubmission

log = logging.getLogger(__name__)

TASK_LIBRARY_PACKAGES = ("ale_py", "gymnasium", "minigrid")
_SPEC_TYPES = {
    "register_agents": (AgentSpec, "name"),
    "register_environments": (EnvironmentSpec, "id"),
    "register_metrics": (MetricSpec, "name"),
}
"""For each registration hook, the type of its specs and the field that identifies one."""
_PLUGIN_ERRORS = (Exception, SystemExit)
_excluded_packages: set[str] = set()


class Plugin:
    def __init__(self, entry_point: EntryPoint, registry: Registry) -> None:
        self.entry_point, self.name, self._registry = entry_point, entry_point.name, registry
        self.package = get_package_name(entry_point.module)
        self.error: str | None = None

    @property
    def origin(self) -> str:
        """The name and version of the distribution that installed the plugin."""
        distribution = self.entry_point.dist
        return f"{distribution.name} {distribution.version}" if distribution else self.entry_point.module

    @property
    def provides(self) -> list[str]:
        """The names of the specs that would be missing without this plugin."""
        return self._registry.list_provided_names(self)

    def mark_broken(self, error: BaseException) -> None:
        self.error = f"{type(error).__name__}: {error}"
        log.warning("Plugin %s (%s) is broken and left out. %s", self.name, self.origin, self.error)


class Registry:
    def __init__(self, plugin_entry_points: Iterable[EntryPoint]) -> None:
        # Built-in plugins go first, so that no other can take their names. pluggy calls the latest plugin first, so
        # the general loaders, at index 0, are the last to be offered a file.
        self.plugins = sorted(
            (Plugin(entry_point, self) for entry_point in plugin_entry_points),
            key=lambda plugin: (
                not plugin.entry_point.module.startswith("gridarena."),
                plugin.name != "formats",
                plugin.name,
            ),
        )
        self._implementations: dict[Plugin, object] = {}
        for plugin in self.plugins:
            try:
                self._implementations[plugin] = plugin.entry_point.load()
            except _PLUGIN_ERRORS as error:
                plugin.mark_broken(error)
        try:
            self._specs = self._collect_specs(self.plugins)
        except _PLUGIN_ERRORS:
            self._specs = self._exclude_broken_plugins()
        self.agents: dict[str, AgentSpec] = self._specs["register_agents"]
        """In the order in which they are offered a file."""
        self.environments: dict[str, EnvironmentSpec] = self._specs["register_environments"]
        self.metrics: dict[str, MetricSpec] = self._specs["register_metrics"]

    def get_agent(self, name: str) -> AgentSpec:
        """Return the spec of the agent or loader `name`, or raise `OptionError` with the known names."""
        if name not in self.agents:
            known = ", ".join(sorted(self.agents))
            raise OptionError(f"No agent or reader is named {name!r}.{suggest_name(name, self.agents)} Known: {known}.")
        return self.agents[name]

    @cached_property
    def private_packages(self) -> set[str]:
        """The packages of the plugins that have no `register_agents` hook, and that the sandbox does not need."""
        agent_hooks = self._create_hooks(self.plugins).register_agents.get_hookimpls()
        needed = {
            plugin.package
            for plugin, implementation in self._implementations.items()
            if any(hook.plugin is implementation for hook in agent_hooks)
        }
        return {plugin.package for plugin in self.plugins} - needed - {"gridarena"}

    def find_environment_package(self, env_id: str) -> str | None:
        """Return the top-level package that defines a task, whether it registers it by hook or with Gymnasium."""
        if env_id in self.environments:
            third_party = (plugin for plugin in self.plugins if plugin.package != "gridarena")
            return next((plugin.package for plugin in third_party if env_id in plugin.provides), None)
        # A plugin that calls gymnasium.register has imported Gymnasium.
        if not (spec := getattr(sys.modules.get("gymnasium"), "registry", {}).get(env_id)):
            return None
        entry_point = spec.entry_point
        return get_package_name(entry_point if isinstance(entry_point, str) else getattr(entry_point, "__module__", ""))

    def list_provided_names(self, plugin: Plugin) -> list[str]:
        """Call the registration hooks without `plugin`, and return the names that are then missing."""
        try:
            remaining = self._collect_specs([other for other in self.plugins if other is not plugin])
        except _PLUGIN_ERRORS:  # Another plugin's wrapper depends on this one's specs, which leaves them unknown.
            return []
        return [name for hook, specs in self._specs.items() for name in specs if name not in remaining[hook]]

    def notify_submission_scored(self, submission: ScoredSubmission) -> None:
        """Call every `submission_scored` hook. An exception is logged with its plugin's name, and stops no other."""
        plugins_by_id = {id(implementation): plugin for plugin, implementation in self._implementations.items()}
        listeners = reversed(self._create_hooks(self.plugins).submission_scored.get_hookimpls())
        self._notify(iter(dict.fromkeys(plugins_by_id[id(listener.plugin)] for listener in listeners)), submission)

    def _notify(self, pending: Iterator[Plugin], submission: ScoredSubmission) -> None:
        """pluggy aborts a call at the first exception, so each plugin gets a call of its own.

        The plugins after a wrapper run inside its call. If it fails before it yields, this loop reaches them.
        """
        for plugin in pending:
            hook = self._create_hooks([plugin]).submission_scored
            inner_calls = [lambda: self._notify(pending, submission)] if _has_wrapper([hook]) else []
            try:
                hook.call_extra(inner_calls, {"submission": submission})
            except _PLUGIN_ERRORS:
                log.exception("Plugin %s failed in submission_scored", plugin.name)

    def _exclude_broken_plugins(self) -> dict[str, dict[str, Any]]:
        """pluggy does not say whose hook raised, so add the plugins one at a time, and blame each one that fails.

        Plugins with wrappers are added last, because a wrapper may depend on the other plugins' specs.
        """
        wrappers: list[Plugin] = []
        others: list[Plugin] = []
        for plugin in list(self._implementations):
            try:
                callers = [getattr(self._create_hooks([plugin]), hook) for hook in _SPEC_TYPES]
            except _PLUGIN_ERRORS:
                callers = []
            (wrappers if _has_wrapper(callers) else others).append(plugin)
        accepted: list[Plugin] = []
        specs = self._collect_specs(accepted)
        for plugin in others + wrappers:
            try:
                specs = self._collect_specs([*accepted, plugin])
                accepted.append(plugin)
            except _PLUGIN_ERRORS as error:
                plugin.mark_broken(error)
                del self._implementations[plugin]
        return specs

    def _collect_specs(self, plugins: Sequence[Plugin]) -> dict[str, dict[str, Any]]:
        relay = self._create_hooks(plugins)
        return {hook: _index_specs(hook, getattr(relay, hook)()) for hook in _SPEC_TYPES}

    def _create_hooks(self, plugins: Sequence[Plugin]) -> pluggy.HookRelay:
        manager = pluggy.PluginManager(hooks.PROJECT)
        manager.add_hookspecs(hooks)
        for index, (plugin, implementation) in enumerate(self._implementations.items()):
            if plugin in plugins:
                manager.register(implementation, f"{plugin.name} ({index})")  # Two packages may use one name.
        manager.check_pending()
        return manager.hook


def _has_wrapper(callers: Iterable[pluggy.HookCaller]) -> bool:
    return any(impl.wrapper or impl.hookwrapper for caller in callers for impl in caller.get_hookimpls())


def _index_specs(hook: str, results: Iterable[Any] | None) -> dict[str, Any]:
    """Validate a hook's results, each of which is one spec or several, and return the specs by name."""
    if results is None:
        raise TypeError(f"the wrapper of {hook} must return the results")
    (spec_type, key), specs = _SPEC_TYPES[hook], {}
    for result in results:
        for spec in [result] if isinstance(result, spec_type) else result:
            if not isinstance(spec, spec_type):
                raise TypeError(f"{hook} must return {spec_type.__name__} objects, not {type(spec).__name__}")
            if (name := getattr(spec, key)) in specs:
                raise ValueError(f"{hook} returns {name!r}, and that name is taken")
            specs[name] = spec
    return specs


@cache
def get_registry() -> Registry:
    """Return the registry of this Python environment, which is loaded on first use."""
    return Registry(point for point in list_entry_points() if get_package_name(point.module) not in _excluded_packages)


@cache
def list_entry_points() -> list[EntryPoint]:
    return list(entry_points(group=hooks.PROJECT))


def exclude_packages(packages: Collection[str]) -> None:
    """Make `get_registry` omit the plugins of these top-level packages, and no others, without importing them."""
    if _excluded_packages != set(packages):
        _excluded_packages.clear()
        _excluded_packages.update(packages)
        get_registry.cache_clear()


def get_package_name(reference: str) -> str:
    """Return the top-level package of "package.module" or "package.module:name"."""
    return reference.partition(":")[0].partition(".")[0]
