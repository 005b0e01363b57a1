"""What takes the place of the real data: the balanced set, the images of the user, and synthesis."""
