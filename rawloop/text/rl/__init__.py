"""Reinforcement learning on text: answers, rewards, tools and episodes."""
