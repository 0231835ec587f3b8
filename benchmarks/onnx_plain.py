"""The peer of shipping.py: the least that labels one photo with ONNX Runtime. python onnx_plain.py FILE PHOTO"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image

session = onnxruntime.InferenceSession(sys.argv[1])
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
pixels = np.asarray(Image.open(sys.argv[2]).convert("RGB").resize((224, 224)))
print(classes[session.run(["probabilities"], {"pixels": pixels[None]})[0].argmax()])
