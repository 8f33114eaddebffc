"""The flat type becomes a PyG batch or a dense dict."""
