"""All that is decided before a weight loads.

`make_plan` checks a config against its model, data, rewards and run folder. It then places the
trainer and the engines on the devices (`layouts`), and chooses what `auto` leaves open from a
memory plan (`memory`, with `engine_memory`, and `frozen` for a teacher and reward models).
`process` makes that placement real, and `identity` tells whether a start continues the same run.
Whatever cannot work is refused here, by name and with its remedy.
"""
