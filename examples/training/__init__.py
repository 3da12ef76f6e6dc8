"""What the DP-SGD scripts share: configs, checkpoints, the loop and the plot."""
