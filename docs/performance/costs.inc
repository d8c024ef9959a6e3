.. Written by tests/benchmarks/run.py from results.json.

.. csv-table::
   :header-rows: 1
   :widths: 52 16 20 12

   "", "Work lost to a kill", "Pause for each save", "Time to resume"
   "**10 MB**", "", "", ""
   "Manager", "1.46 s", "7.05 ms", "11.7 ms"
   "torch", "2.50 s", "20.9 ms", "4.20 ms"
   "torch async_save", "2.50 s", "5.54 ms", ""
   "safetensors", "2.50 s", "18.5 ms", "2.16 ms"
   "Orbax", "2.50 s", "10.1 ms", "14.1 ms"
   "extensions.snapshot", "18.0 s", "359 ms", "50.9 ms"
   "extensions.snapshot, uncompressed", "2.50 s", "9.07 ms", "8.97 ms"
   "**ResNet-50 with Adam**", "", "", ""
   "Manager", "5.33 s", "45.6 ms", "145 ms"
   "torch", "76.8 s", "581 ms", "168 ms"
   "torch async_save", "76.8 s", "66.3 ms", ""
   "safetensors", "76.8 s", "499 ms", "56.3 ms"
   "Orbax", "76.8 s", "94.6 ms", "671 ms"
   "extensions.snapshot", "622 s", "12,437 ms", "1,691 ms"
   "extensions.snapshot, uncompressed", "76.8 s", "280 ms", "338 ms"
