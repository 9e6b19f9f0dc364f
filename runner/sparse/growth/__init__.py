"""Growth: train a narrower or shallower model first, then widen or deepen it to the real one."""
