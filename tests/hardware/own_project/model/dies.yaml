_target_: odd_parts.Dies
step: 5
marker: ???
