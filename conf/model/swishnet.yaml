kind: swishnet
