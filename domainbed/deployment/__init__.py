"""From a run to a model that others can use, and from that model to predictions.

`exporting` finds a run's model and describes it, and `model` opens the result. New files then pass through
`inputs`, which `checks` compares with the training data, into `predicting` and `segments`, or `adapting`.
`adapting_sweep` measures adaptations on a sweep's models, under the `protocols`.
"""
