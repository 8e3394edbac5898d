"""Causes of wrong scores. One number for each input says little, so every test takes several inputs."""
