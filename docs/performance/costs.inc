.. Written by tests/benchmarks/run.py from results.json.

.. csv-table::
   :header-rows: 1
   :widths: 52 16 20 12

   "", "Work lost to a kill", "Pause for each save", "Time to resume"
   "**10 MB**", "", "", ""
   "Manager", "2.50 s", "4.93 ms", "7.32 ms"
   "torch", "2.50 s", "18.3 ms", "4.16 ms"
   "torch async_save", "2.50 s", "5.70 ms", ""
   "safetensors", "2.50 s", "21.7 ms", "2.00 ms"
   "Orbax", "2.50 s", "5.70 ms", "15.4 ms"
   "extensions.snapshot", "17.5 s", "350 ms", "53.1 ms"
   "extensions.snapshot, uncompressed", "2.50 s", "11.8 ms", "8.43 ms"
   "**ResNet-50 with Adam**", "", "", ""
   "Manager", "76.8 s", "42.9 ms", "125 ms"
   "torch", "76.8 s", "531 ms", "141 ms"
   "torch async_save", "76.8 s", "64.5 ms", ""
   "safetensors", "76.8 s", "600 ms", "46.9 ms"
   "Orbax", "76.8 s", "114 ms", "509 ms"
   "extensions.snapshot", "539 s", "10,785 ms", "1,577 ms"
   "extensions.snapshot, uncompressed", "76.8 s", "251 ms", "282 ms"
