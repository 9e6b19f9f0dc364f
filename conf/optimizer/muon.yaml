# Muon for convolutions and hidden linear layers, and AdamW for the rest.
defaults: [/settings/optimizer/muon]
