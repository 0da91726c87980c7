"""Times the scheduler's candidates on a call's own arrays. `runtime/launch/tuning` remembers the winners."""
