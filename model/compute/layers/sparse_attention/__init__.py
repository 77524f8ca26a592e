"""DeepSeek-V4's compressed sparse attention. docs/internals/deepseek-v4.md has the design."""
