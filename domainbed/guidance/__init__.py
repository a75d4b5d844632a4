"""The mathematics of Mixup sets, Pareto weights and adversarial splits, free of any training loop."""
