"""Models that write text: how they are exported, run and judged. docs/language.md describes their programs."""
