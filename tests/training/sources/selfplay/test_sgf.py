import codecs
import json
import random
import re

import numpy as np
import pytest
from sgfmill import sgf, sgf_moves

from training.sources import timesplit
from training.sources.selfplay import DataError, format_game, read_games
from training.sources.selfplay._sgf import reader, scan_games
from training.sources.selfplay._sgf.tree import MAX_DEPTH, MAX_NODES


@pytest.fixture
def save(tmp_path):
    def save(record):
        path = tmp_path / "record.sgf"
        path.write_bytes(record.encode() if isinstance(record, str) else record)
        return path

    return save


@pytest.fixture
def moves_of(save):
    return lambda record: [game.moves.tolist() for game in read_games(save(record))]


def summary(game):
    board = game.final_board()
    assert (board.dtype, board.shape) == (np.int8, (game.size, game.size))
    return {
        "size": game.size,
        "komi": game.komi,
        "moves": len(game.moves),
        "passes": (game.moves == game.size**2).sum(),
        "black": (board == 1).sum(),
        "white": (board == -1).sum(),
        "winner": game.winner,
    }


def expected_summary(game):
    results = {"B+": 1, "W+": -1, "draw": 0, "黒中押し勝ち": 1, "백불계승": -1, "흑0.5집승": 1}
    winner = next((side for text, side in results.items() if text in (game["result"] or "")), None)
    counts = {key: game[key] for key in ("size", "moves", "passes", "black", "white")}
    return {**counts, "komi": game["komi"] or 0, "winner": winner}


def with_line_ending(ending):
    return lambda data, encoding: re.sub("\r\n|\r|\n", ending, data.decode(encoding)).encode(
        encoding
    )


def saved_as(target):
    return lambda data, encoding: data.decode(encoding).encode(target)


RESAVED = {
    "unchanged": lambda data, encoding: data,
    "lf": with_line_ending("\n"),
    "crlf": with_line_ending("\r\n"),
    "cr": with_line_ending("\r"),
    "mark-added": lambda data, encoding: codecs.BOM_UTF8 + data,
    **{name: saved_as(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
}


@pytest.mark.parametrize("resave", RESAVED.values(), ids=RESAVED)
def test_real_records_give_their_moves_and_stones(test_data, save, resave):
    folder = test_data / "sgf"
    files = json.loads((folder / "expected.json").read_bytes())["files"]
    assert sorted(files) == sorted(path.name for path in folder.glob("*.sgf"))
    for name, facts in files.items():
        games = read_games(save(resave((folder / name).read_bytes(), facts["encoding"])))
        expected = [expected_summary(game) for game in facts["games"] if "not_go" not in game]
        assert list(map(summary, games)) == expected, name


@pytest.mark.parametrize("name", ["kgs_chat_passes", "ogs_nested", "handicap2_9x9"])
def test_the_final_board_is_sgfmills(test_data, name):
    path = test_data / "sgf" / f"{name}.sgf"
    board, plays = sgf_moves.get_setup_and_moves(sgf.Sgf_game.from_bytes(path.read_bytes()))
    for color, point in plays:
        if point:
            board.play(*point, color)
    stones = [[{"b": 1, "w": -1, None: 0}[stone] for stone in row] for row in board.board[::-1]]
    assert read_games(path)[0].final_board().tolist() == stones


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ("(;SZ[3];B[ba];B[];W[tt];W[pass];B[ab])", [[1, 9, 9, 9, 3]]),
        ("(;SZ[20];B[tt];W[])", [[399, 400]]),
        ("(;SZ[3];B[aa](;W[ba](;B[ca])(;B[zz]))(;W[cc]))", [[0, 1, 2]]),
        ("(;(;B[aa])(;B[ba]))", [[0]]),
        ("(;B[aa](;GM[1]W[ba])(;GM[1]W[ca]))", [[0, 1]]),
        ("Hi (;-) see (B[cc] here)\n(;B[aa]) and (;B[ba])) bye (;", [[0], [1]]),
        ("(;GM[1];B[aa]\n(;GM[1];B[ba])(;GM[1];B[ca](;W[da]", [[0], [1], [2, 3]]),
        ("for (;;) {} (;B[aa]) (;)", [[0], []]),
        ("(;GM[3];B[e4])(;GM[1];B[aa])", [[0]]),
        ("(SZ[3]\n;B[aa]W[ba])", [[0, 1]]),
        ("(;SiZe[3];Black [a\r\nb];w[BA])", [[3, 1]]),
        ("(;SZ[3]\\r\\n;B[aa]\\r\\n)\0\0\x1a", [[0]]),
        ("(;C[a\\];B[cc\\]\\\\];B[aa]C[(;W[bb\\])])", [[0]]),
        ("(;PB[kim[3k]]C[lee [2d]: hi :)\nkim [3k]: hello];B[aa])", [[0]]),
        ("(;GM[go_3x3]SZ[3];B[0];W[9];B[8])", [[6, 9, 2]]),
    ],
)
def test_kinds_of_record_give_their_main_line(moves_of, record, expected):
    assert moves_of(record) == expected


@pytest.mark.parametrize("declared", ["", "CA[UTF-8]", "CA[{}]"])
@pytest.mark.parametrize("encoding", ["shift_jis", "gbk", "big5", "gb18030", "iso2022_jp"])
def test_second_bytes_are_never_syntax(moves_of, encoding, declared):
    characters = [chr(code).encode(encoding, "ignore") for code in range(0x4E00, 0x7000)]
    for byte in b"[\\]":
        text = next(c for c in characters if c.removesuffix(b"\x1b(B")[-1:] == bytes([byte]))
        record = b"(;PB[#]SZ[3]%b;C[(#) a#b]B[aa]C[#\\]#];W[ba]LB[aa:#][bb:#]C[#]) end (;B[ca]C[#])"
        record = (record % declared.format(encoding).encode()).replace(b"#", text)
        assert moves_of(record) == [[0, 1], [2]]


def test_text_escaped_by_the_byte_or_in_latin_1_loses_no_move(moves_of):
    assert moves_of(b"(;C[\x83\\\\];B[aa]C[\x83\\]];W[ba]C[[\xe9\\] \xe9];B[ca])") == [[0, 1, 2]]


@pytest.mark.parametrize(
    ("winner", "results"),
    [
        (1, ["B+R", "b+0.5", "B+", "Black wins", "1", "+2.5", "1.000000"]),
        (-1, ["W+Time", " W + 3", "White+R", "-1", "-0.5"]),
        (0, ["0", "0.0", "Draw", "Jigo"]),
        (None, ["", "?", "Void", "Both lost", "nan", "Black resigned"]),
    ],
)
def test_results_give_the_winner(save, winner, results):
    games = read_games(save("".join(f"(;RE[{result}])" for result in results)))
    assert [game.winner for game in games] == [winner] * len(results)


@pytest.mark.parametrize(
    ("result", "encoding", "winner"),
    [
        ("白中押し勝ち", "euc_jp", -1),
        ("黒3目半勝ち", "shift_jis", 1),
        ("黑中盘胜", "gbk", 1),
        ("白超时负", "gbk", 1),
        ("白认输", "gbk", 1),
        ("白贏", "big5", -1),
        ("白中盤勝", "big5", -1),
        ("흑 불계승", "euc_kr", 1),
        ("持碁", "shift_jis", 0),
    ],
)
def test_results_in_words_give_the_winner(save, result, encoding, winner):
    assert read_games(save(f"(;RE[{result}];B[aa])".encode(encoding)))[0].winner == winner


@pytest.mark.parametrize(
    ("record", "size", "winner"),
    [
        ("(;C[two games](;SZ[9]RE[B+1];B[aa])(;SZ[13]RE[W+1];B[bb]))", 9, 1),
        ("(;GM[1](;B[aa]SZ[9])(;B[bb]SZ[13]RE[W+1]))", 9, None),
        ("(;SZ[9];B[aa](;W[bb](;B[cc]RE[W+1]SZ[5])))", 9, -1),
        ("(;SZ[9];B[aa](;W[bb]RE[W+1])(;W[cc]RE[B+1]))", 9, None),
        ("(;SZ[9];B[aa]\n(;RE[W+1]SZ[5];B[aa])", 9, None),
    ],
)
def test_subtrees_give_size_and_result_unless_play_has_forked(save, record, size, winner):
    game = read_games(save(record))[0]
    assert (game.size, game.winner) == (size, winner)


def test_set_up_stones_are_placed_between_moves(save):
    [game] = read_games(save("(;AB[ba:aa]SZ[3];W[cc];B[cc]AE[cc][aa]AW[];AW[ac])"))
    assert game._setup_before.tolist() == [0, 0, 1, 1, 2]
    assert game.final_board().tolist() == [[0, 1, 0], [0, 0, 0], [-1, 0, 1]]


def test_visit_ids_count_rows_from_the_bottom(save):
    [game] = read_games(save("(;SZ[3];P[0:5, 9:.5,4:0,8:1e2]B[ac]V[-0.5]R[x];W[aa];B[]P[]R[1])"))
    assert game._visit_offsets.tolist() == [0, 3, 3, 3]
    assert game._visit_moves.tolist() == [6, 9, 2]
    assert game._visit_counts.tolist() == [5, 0.5, 100]
    np.testing.assert_array_equal(game.values, [-0.5, np.nan, np.nan])
    np.testing.assert_array_equal(game.rewards, [np.nan, np.nan, 1])


def test_the_written_form_is_stable():
    visits = [[3, 0, 0, 1, 0], [0] * 5]
    text = format_game(2, 7.5, [0, 4], result=-3.5, visits=visits, values=[0.25, 1], rewards=[0, 1])
    assert text == (
        "(;GM[1]FF[4]CA[UTF-8]SZ[2]KM[7.5]RE[W+3.5];B[aa]P[2:3,1:1]V[0.25]R[0];W[]V[1]R[1])\n"
    )


def test_numbers_are_written_as_sgf_has_them(save):
    numbers = {"values": [3e-05, np.nan], "rewards": [-2.5e7, np.inf]}
    visits = [[1e-7, 0, 0, 2e10, 0], [0] * 5]
    text = format_game(2, 1e-5, [0, 4], result=1e6, visits=visits, **numbers)
    assert text.endswith(
        "KM[0.00001]RE[B+1000000];B[aa]P[2:0.0000001,1:20000000000]V[0.00003]R[-25000000];W[])\n"
    )
    [game] = read_games(save(text))
    np.testing.assert_array_equal(game.values, np.float32([3e-05, np.nan]))
    np.testing.assert_array_equal(game.visits(), np.float32(visits))


@pytest.mark.parametrize(
    ("record", "black"),
    [
        ("SZ[19]HA[4];W[qf];B[nc];W[fq]", "dd dp nc pd pp"),
        ("HA[2];W[qf]", "dp pd"),
        ("HA[3];W[qf]", "dd dp pd"),
        ("HA[3];W[dd]", "dp pd pp"),
        ("HA[5];W[qf]", "dd dp jj pd pp"),
        ("HA[6];W[qf]", "dd dj dp pd pj pp"),
        ("HA[9];W[qf]", "dd dj dp jd jj jp pd pj pp"),
        ("SZ[13]HA[2];W[aa]", "dj jd"),
        ("SZ[9]HA[5];W[aa]", "cc cg ee gc gg"),
        ("HA[2]AB[aa][bb];W[qf]", "aa bb"),
        ("HA[2];B[aa];B[bb];W[qf]", "aa bb"),
        ("HA[2];W[pd]", ""),
        *((f"{root};W[aa]", "") for root in ["HA[1]", "HA[25]", "HA[x]", "SZ[5]HA[2]"]),
    ],
)
def test_a_handicap_without_its_stones_takes_the_fixed_points(save, record, black):
    [game] = read_games(save(f"(;GM[1]{record})"))
    stones = np.argwhere(game.final_board().T == 1) + ord("a")
    assert [bytes(stone).decode() for stone in stones.tolist()] == black.split()


@pytest.mark.parametrize("written", [750, 375])
def test_komi_is_read_as_written(save, written):
    assert read_games(save(f"(;GM[1]AP[foxwq]KM[{written}];B[aa])"))[0].komi == written


@pytest.mark.parametrize(("size", "result"), [(2, 1), (5, -1), (19, 0), (25, None)])
def test_written_games_read_back(save, size, result):
    moves = random.Random(size).sample(range(size**2 + 1), size**2 + 1)
    visits = np.random.default_rng(size).integers(0, 3, (len(moves), len(moves)))
    text = format_game(size, 0.5, moves, result=result, visits=visits)
    [game] = read_games(save(text))
    assert (game.size, game.komi, game.winner, game.moves.tolist()) == (size, 0.5, result, moves)
    assert game.visits().tolist() == visits.tolist()
    assert len(sgf.Sgf_game.from_string(text).get_main_sequence()) == len(moves) + 1


@pytest.mark.parametrize(("moves", "visits"), [([-1], None), ([0], [[1]]), ([0], [[-1] * 5])])
def test_the_writer_refuses_what_could_not_be_read(moves, visits):
    with pytest.raises(ValueError, match=r"off the board|5 finite counts"):
        format_game(2, 0, moves, result=None, visits=visits)


@pytest.mark.parametrize("data", [b"", b"a,b\n1,2 (3)\n", b"\x89PNG\r\n\0\xff", b"\xff\xfe("])
def test_a_file_that_is_not_sgf_is_named(save, data):
    with pytest.raises(DataError, match=r"record\.sgf: not an SGF file") as caught:
        read_games(path := save(data))
    assert caught.value.path == str(path)


def test_both_sources_raise_one_error_for_bad_files():
    assert DataError is timesplit.DataError


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ("(;SZ[3];B[aa];W[da])", ", move 2: W[da] is off the board"),
        ("(;SZ[3];B[10])", ", move 1: B[10] is off the board"),
        ("(;SZ[3];B[aa];AB[aa:dd])", ", move 2: AB[aa:dd] is off the board"),
        ("(;SZ[3];B[aa];W[];B[bb];W[aa];B[cc])", ", move 4: W[aa] is onto a stone"),
        ("(;SZ[3];B[aa];AW[bb];B[bb])", ", move 2: B[bb] is onto a stone"),
        ("(;SZ[9];B[aa])", ": its board is 9x9, not 3x3"),
        ("(;SZ[26])", ": SZ[26] is not supported"),
        ("(;SZ[3:4])", ": SZ[3:4] is not supported"),
        ("(;SZ[3];B[aa];Wbb];B[cc])", ", move 2: expected a property"),
        ("(;SZ[3]C[a],B[aa])", ", move 1: expected a property"),
        ("(;SZ[3];[aa])", ", move 1: a value has no property name"),
        ("(;SZ[3];B[aa]);W[bb])", ", move 2: moves follow"),
        *(
            (f"(;SZ[3];B[aa];W[bb]P[{text}])", f", move 2: P[{text}] is not a list of visits")
            for text in ("10:1", "-1:1", "1:-1", "1:nan", "1:1e99", "1", "1:", "1:2:3", ".5:1", ",")
        ),
    ],
)
def test_a_bad_game_is_located_and_spoils_no_other(save, record, message):
    path = save(f"(;SZ[3];B[aa]){record}(;SZ[3];B[ba])")
    first, error, last = scan_games(path, size=3)
    assert str(error).startswith(f"{path}: game 2{message}")
    assert (type(error), error.path) == (DataError, str(path))
    assert (first.moves.tolist(), last.moves.tolist()) == ([0], [1])


def test_a_file_cut_inside_a_value_is_refused(save):
    with pytest.raises(ValueError, match=r"record\.sgf: game 1, move 2: the file ends inside"):
        read_games(save("(;B[aa];W[b"))


def test_games_at_the_limits_are_read(moves_of):
    assert min(MAX_NODES, MAX_DEPTH) >= 10_000
    assert moves_of("(;B[]" * MAX_DEPTH + ")" * MAX_DEPTH) == [[361] * MAX_NODES]


@pytest.mark.parametrize(
    ("start", "piece", "message"),
    [
        ("(;", ";B[]", "100,000 nodes"),
        ("(;", "(;B[]", "100,000 levels"),
        ("(;B[]", "(", "100,000 levels"),
        ("(;B", "[]", "100,000 moves"),
        ("(;AB", "[aa]", "100,000 set-up stones"),
        ("", "(", "not an SGF file"),
        ("", "(;", "not an SGF file"),
    ],
)
def test_games_past_the_limits_are_refused(save, start, piece, message):
    with pytest.raises(ValueError, match=message):
        read_games(save(start + piece * (MAX_NODES + 1)))


def test_point_lists_count_towards_the_limit(save):
    with pytest.raises(ValueError, match="100,000 set-up stones"):
        read_games(save("(;AB" + "[aa:ss]" * 1000 + ")"))


def test_a_file_past_the_limit_is_refused(save):
    path = save("(;B[aa])")
    with path.open("ab") as file:
        file.truncate(reader.MAX_FILE_BYTES + 1)
    with pytest.raises(ValueError, match=r"record\.sgf: the file is larger than"):
        read_games(path)
