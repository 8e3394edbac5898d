"""What both sides of a process boundary see. Needs only NumPy and safetensors, and runs on Python 3.9."""
