"""The description of a change that an organiser reviews before applying it."""

from dataclasses import dataclass, field


@dataclass
class Plan:
    """Lines contain names and no ids, because a preview is rolled back and the applied change gets other ids."""

    added: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    moved: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """Effects that the organiser may not intend."""

    @property
    def is_additive(self) -> bool:
        return not (self.changed or self.moved or self.removed)

    def get_sections(self) -> dict[str, list[str]]:
        """Return the non-empty lists by heading."""
        sections = {
            "Check": self.warnings,
            "Notes": self.notes,
            "Changed": self.changed,
            "Moved": self.moved,
            "Removed": self.removed,
            "Missing from the file": self.missing,
            "Added": self.added,
        }
        return {heading: lines for heading, lines in sections.items() if lines}
