"""The tables and figures of the MReLU paper, as presets of a comparison.

Liu Hai, Liu Bo and Hu Yu, "Multi-Slope Adaptive Convolutional Neural Network Activation
Function", 2020, DOI 10.3969/j.issn.1674-1579.2020.03.004.
"""

from jaxacts.experiments.paper.reproduce import ReproductionConfig, reproduce_paper

__all__ = ["ReproductionConfig", "reproduce_paper"]
