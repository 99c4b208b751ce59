"""Where models come from and go to: the hub, saved models, manifests and run folders."""
