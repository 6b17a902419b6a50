"""From a legalized graph to a DLC and a context binary, through Qualcomm's compiler."""
