"""CMake scans every C++20 source for modules, with a separate executable if clang compiles it."""

from manybuild.workspace.module_scanner import create_rule

SOURCES = {
    "numbers.cppm": """
        module;
        #include <assert.h>
        export module numbers;
        export import :tens;
        export int get_ones();
    """,
    "tens.cppm": "export module numbers:tens;\nexport int get_tens() { return 40; }\n",
    "ones.cpp": "module numbers;\nint get_ones() { return 2; }\n",
    "core.cpp": """
        #ifdef ABSENT
        import absent;
        #endif
        import numbers;
        extern "C" int answer() { return get_tens() + get_ones(); }
    """,
    "plain.cpp": '#include <assert.h>\nconst char *script = R"(\nimport os;\n)";\n',
}


def test_clang_builds_cxx20_with_and_without_modules(project_with_toolchains):
    cmake_lists = """
        cmake_minimum_required(VERSION 3.28)
        project(tiny LANGUAGES C CXX)
        set(CMAKE_CXX_STANDARD 20)
        find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
        python_add_library(tiny MODULE WITH_SOABI module.c core.cpp ones.cpp plain.cpp)
        target_sources(tiny PRIVATE FILE_SET CXX_MODULES FILES numbers.cppm tens.cppm)
        install(TARGETS tiny DESTINATION .)
    """
    project_with_toolchains.write_cmake_project(SOURCES).write_files(
        {"CMakeLists.txt": cmake_lists}
    )
    variant = project_with_toolchains.write_config(
        'toolchain.compiler = "clang-19"'
    ).build_single_variant()
    assert variant.answer == 42
    assert "/plain.cpp\n" in variant.log.partition("manybuild: compiled")[2]


def test_scanner_parses_all_module_directives():
    text = """
        module;
        char quote = '"'; const char *text = "R\\"(";
        __preprocessed_module a.b : part [[deprecated]];
        export import :other;
        import c;
        import::function();
        module :private;
    """
    rule = create_rule(text, "part.cppm", "part.o")
    assert rule["provides"] == [
        {"logical-name": "a.b:part", "is-interface": False, "source-path": "part.cppm"}
    ]
    assert rule["requires"] == [{"logical-name": "a.b:other"}, {"logical-name": "c"}]
