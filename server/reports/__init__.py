"""Read-only views of the results: leaderboards, gradebooks, exports, and previews of a change."""
