"""OpenVINO's IR, with NNCF's weight compression."""

from samebits.targets.openvino.target import OpenVinoTarget

TARGET = OpenVinoTarget()
