"""Fitting a shape model to landmarks, points, partial shapes or any loss."""
