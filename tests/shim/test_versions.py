def test_a_lazy_modules_version_is_found_without_asking_it(box):
    lazy = "def __getattr__(name): print('asked for', name); raise AttributeError(name)\n"
    box.write(lazy + "_objects = {'__version__': '5.1'}", "transformers/__init__.py")
    box.write(lazy, "diffusers/__init__.py")
    (box.folder / "diffusers-0.40.dist-info").mkdir()
    result = box.python("import transformers, diffusers, gpuwatch; gpuwatch.watch()")
    versions = box.report()["environment"]["versions"]
    assert (versions["transformers"], versions["diffusers"], result.stdout) == ("5.1", "0.40", "")


def test_each_imported_distribution_is_found_under_its_own_name(box):
    for folder, file in (
        ("Paint_Box-1.2", "PBX/__init__.py"),
        ("vendor_part-3.0", "vendor/part/__init__.py"),
        ("never_imported-9", "never_imported.py"),
    ):
        (box.folder / file).parent.mkdir(parents=True, exist_ok=True)
        box.write("", file)
        box.write(f"{file},,\n", f"{folder}.dist-info/RECORD")
    box.python("import PBX, vendor.part, json, gpuwatch; gpuwatch.watch()")
    versions = box.report()["environment"]["versions"]
    assert (versions["paint_box"], versions["vendor_part"]) == ("1.2", "3.0")
    assert not versions.keys() & {"never_imported", "json", "PBX"}
