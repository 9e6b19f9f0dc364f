"""What a run shows and leaves: console, TensorBoard, CSV, plots and sweep tables."""

import logging

# Hydra sends every library's notes to the console, and matplotlib has one about its font cache on first use.
logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)
