"""An exported monitor on a camera or a video, with no torch and no oddlens.

Usage: python onnxruntime_camera.py road-fast.onnx [VIDEO, or a camera's number]
"""

import sys

import cv2
import onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1])
source = sys.argv[2] if len(sys.argv) > 2 else "0"
camera = cv2.VideoCapture(int(source) if source.isdigit() else source)
if not camera.isOpened():
    sys.exit(f"Cannot open {source}")

while (frame := camera.read()[1]) is not None:
    image = cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)[None]
    mask, alarm = session.run(["mask", "alarm"], {"image": image})
    state = f"ALARM, box {cv2.boundingRect(mask[0].view('uint8'))}" if alarm[0] else "clear"
    print(f"{camera.get(cv2.CAP_PROP_POS_MSEC) / 1000:.2f} s: {state}")
