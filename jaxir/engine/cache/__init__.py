"""What the device holds of each sequence, as the host keeps track of it. Nothing here touches the device."""
