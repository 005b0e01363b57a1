"""Images, whatever the model: reading, framing, drawing, keeping and augmenting them."""
