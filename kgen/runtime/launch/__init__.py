"""From a call's arguments to launches: what a plan may assume, the checks of each call, and the plan runner."""
