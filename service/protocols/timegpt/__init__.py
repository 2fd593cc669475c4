"""The API of TimeGPT's `nixtla` client, as a translation of `/forecast` and `/anomalies`."""
