.. Written by tests/benchmarks/run.py from results.json.

.. csv-table::
   :header-rows: 1
   :widths: 52 16 20 12

   "", "Pause for each save", "Work lost to a kill", "Time to resume"
   "**10 MB**", "", "", ""
   "Manager", "4.93 ms", "2.50 s", "7.32 ms"
   "torch", "18.3 ms", "2.50 s", "4.16 ms"
   "torch async_save", "5.70 ms", "2.50 s", ""
   "safetensors", "21.7 ms", "2.50 s", "2.00 ms"
   "Orbax", "5.70 ms", "2.50 s", "15.4 ms"
   "extensions.snapshot", "350 ms", "17.5 s", "53.1 ms"
   "extensions.snapshot, uncompressed", "11.8 ms", "2.50 s", "8.43 ms"
   "**ResNet-50 with Adam**", "", "", ""
   "Manager", "42.9 ms", "76.8 s", "125 ms"
   "torch", "531 ms", "76.8 s", "141 ms"
   "torch async_save", "64.5 ms", "76.8 s", ""
   "safetensors", "600 ms", "76.8 s", "46.9 ms"
   "Orbax", "114 ms", "76.8 s", "509 ms"
   "extensions.snapshot", "10,785 ms", "539 s", "1,577 ms"
   "extensions.snapshot, uncompressed", "251 ms", "76.8 s", "282 ms"
