"""The web page at `/`: its files, and the one route that tells it how the server is."""
