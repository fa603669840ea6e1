"""The models that the TPU compiler once judged, or that other people have timed on TPUs."""
