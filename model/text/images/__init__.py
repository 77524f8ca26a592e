"""From a message's image to tiles of pixels, and to the tokens that stand for them.

    Image ─▶ viewer.inspect ─▶ Picture ─▶ a mark in a turn's text ─▶ tokens ─▶ viewer.with_tiles

A picture is cut into tiles only once its prompt is known to fit, since tiles are far larger.
"""
