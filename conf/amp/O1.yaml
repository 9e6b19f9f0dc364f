# fp32 weights under autocast, with a dynamic loss scale.
kind: O1
