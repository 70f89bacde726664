"""Assembling what a Pi boots: the boot set, the device trees and the kernel."""
