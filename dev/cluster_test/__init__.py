"""`make cluster-test`: the chart on real kubelets, under traffic."""
