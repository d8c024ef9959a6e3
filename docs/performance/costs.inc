.. Written by tests/benchmarks/run.py from results.json.

.. csv-table::
   :header-rows: 1
   :widths: 52 16 20 12

   "", "Work lost to a kill", "Pause for each save", "Time to resume"
   "**10 MB**", "", "", ""
   "Manager", "0.78 s", "6.34 ms", "12.3 ms"
   "torch", "2.50 s", "25.6 ms", "5.88 ms"
   "torch async_save", "2.50 s", "4.66 ms", ""
   "safetensors", "2.50 s", "23.3 ms", "2.14 ms"
   "Orbax", "2.50 s", "6.75 ms", "24.4 ms"
   "extensions.snapshot", "18.3 s", "366 ms", "54.0 ms"
   "extensions.snapshot, uncompressed", "2.50 s", "15.3 ms", "9.32 ms"
   "**ResNet-50 with Adam**", "", "", ""
   "Manager", "6.12 s", "47.8 ms", "119 ms"
   "torch", "76.8 s", "614 ms", "379 ms"
   "torch async_save", "76.8 s", "63.8 ms", ""
   "safetensors", "76.8 s", "526 ms", "45.7 ms"
   "Orbax", "76.8 s", "160 ms", "496 ms"
   "extensions.snapshot", "621 s", "12,410 ms", "1,630 ms"
   "extensions.snapshot, uncompressed", "76.8 s", "339 ms", "300 ms"
