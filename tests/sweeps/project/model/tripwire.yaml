_target_: tripwire.Tripwire
width: 16
crash: false
