"""Variables that keep Google's libraries from looking for a metadata server. It imports none of them."""

NOWHERE = "127.0.0.1:9"  # refuses at once
NO_METADATA = {
    "NO_GCE_CHECK": "true",
    "GCE_METADATA_HOST": NOWHERE,
    "GCE_METADATA_ROOT": NOWHERE,
    "GCE_METADATA_IP": NOWHERE,
}
