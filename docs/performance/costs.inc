.. Written by tests/benchmarks/run.py from results.json.

.. csv-table::
   :header-rows: 1
   :widths: 52 16 20 12

   "", "Work lost to a kill", "Pause for each save", "Time to resume"
   "**10 MB**", "", "", ""
   "Manager", "0.84 s", "6.97 ms", "12.2 ms"
   "torch", "2.50 s", "22.9 ms", "4.43 ms"
   "torch async_save", "2.50 s", "6.03 ms", ""
   "safetensors", "2.50 s", "20.9 ms", "2.17 ms"
   "Orbax", "2.50 s", "6.24 ms", "13.6 ms"
   "extensions.snapshot", "17.6 s", "353 ms", "51.8 ms"
   "extensions.snapshot, uncompressed", "2.50 s", "8.99 ms", "10.0 ms"
   "**ResNet-50 with Adam**", "", "", ""
   "Manager", "5.38 s", "51.6 ms", "154 ms"
   "torch", "76.8 s", "593 ms", "134 ms"
   "torch async_save", "76.8 s", "71.5 ms", ""
   "safetensors", "76.8 s", "578 ms", "43.1 ms"
   "Orbax", "76.8 s", "103 ms", "586 ms"
   "extensions.snapshot", "533 s", "10,656 ms", "1,570 ms"
   "extensions.snapshot, uncompressed", "76.8 s", "259 ms", "272 ms"
