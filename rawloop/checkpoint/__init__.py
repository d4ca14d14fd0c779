"""The checkpoint format, its writer and its reader. It needs torch and safetensors, and knows no recipe."""
