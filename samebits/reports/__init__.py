"""The HTML page about a run: which models it compares, their scores, and the charts."""
