"""A project becomes a release and an image. Each folder imports only those after it.

starter, baseline, mkosi, compose, steps, image, boot, compliance, containers, project, gate, traits
"""
