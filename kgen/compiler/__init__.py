"""Private. Python source to tensor IR, to stages and schedules, to thread IR."""
