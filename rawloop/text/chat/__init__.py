"""The one path from a row to tokens: its form, its messages, the template, the renderer and the encoding."""
