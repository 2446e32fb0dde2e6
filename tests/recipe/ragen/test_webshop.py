import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from hpo.errors import ConfigError, DataError
from recipe.ragen.games.webshop import WebShop, make_data
from recipe.ragen.games.webshop.catalogue import FILES, parse_catalogue
from recipe.ragen.games.webshop.generated import generate_catalogue
from recipe.ragen.games.webshop.goals import Goal, split_goals
from recipe.ragen.games.webshop.words import nouns, plain_colour

# Eleven nouns, so that one shared is under 0.1, two are under 0.2, and three are over.
TITLE = "Acme Trail Hiking Boot for Men with Leather Toe Cap, Rubber Sole, Ankle Strap"
OPTIONS = {"Color": [{"value": "Dark Brown"}, {"value": "Brown/Tan "}, {"value": "Red"}], "Size": [{"value": "Ten"}]}
BOOT = {"attributes": ["non slip", "arch support"]}


def record(asin, name, **changes):
    plain = {"full_description": "", "small_description": "", "pricing": "$20.00", "customization_options": OPTIONS}
    return {"asin": asin, "name": name, "query": asin, "product_category": "Other", **plain, **changes}


def write(folder, records, instructions, dataset="small"):
    for name, content in zip(FILES[dataset], (records, instructions), strict=True):
        (folder / name).write_text(json.dumps(content))
    return WebShop(dataset=dataset, data_dir=str(folder))


@pytest.fixture(scope="module")
def boots(tmp_path_factory):
    """Makes games whose goal is the boot in dark brown, size ten, for up to $30."""
    shelf = [
        record("GOAL", TITLE, query="Boots ", product_category="Shoes \u203a Men \u203a Boots"),
        record("DEAR", TITLE, pricing="$1,030.00"),
        record("ATCAP", TITLE, pricing="$30"),
        record("PLAIN", TITLE),
        record("INTEXT", TITLE, full_description="Has Arch Support.", small_description=["Warm", "Non slip tread"]),
        record("FUZZY", TITLE),
        record("THREE", "Trail Hiking Boot"),
        record("TWO", "Hiking Boot"),
        record("QUERY", "Hiking Boot", query="boots"),
        record("PATH", "Hiking Boot", product_category="Men \u203a Shoes"),
        record("ONE", "Boot Polish", query="boots"),
        record("NONE", "Garden Hose for the Patio", query="boots"),
    ]
    known = {item["asin"]: BOOT for item in shelf} | {"PLAIN": {}, "INTEXT": {}}
    known["FUZZY"] = {"attributes": ["Non-Slip sole", "back support"]}
    known["GOAL"] = BOOT | {"instruction": "I want boots.", "instruction_attributes": BOOT["attributes"]}
    records, instructions = generate_catalogue(200)
    game = write(tmp_path_factory.mktemp("full"), shelf + records, known | instructions, "full")
    goal = Goal(parse_catalogue(shelf, known, "", "")[0], {"color": "dark brown", "size": "ten"}, 30)

    def start():
        game.reset(0)
        game.goal = goal
        return game

    return start


def buy(game, asin, options, query):
    game.step(f"search[{query}]")
    while f"click[{asin.lower()}]" not in game.render():
        assert game.step("click[next >]").valid
    for label in (asin, *options):
        outcome = game.step(f"click[{label}]")
        assert outcome.valid and outcome.effective and not outcome.done and not any(outcome.metrics.values())
    return game.step("click[Buy Now]")


def page(game):
    return game.render().split("\n")[0].split(" [SEP] ")[2:]


def labels(game):
    return re.findall(r"click\[(.*?)\]", game.render())


RIGHT = ("dark brown", "ten")


@pytest.mark.parametrize(
    ("asin", "options", "reward", "parts"),
    [
        ("GOAL", RIGHT, 1, (1, 1, 1, 1)),
        ("GOAL", ("red", "brown | tan", "ten"), 1, (1, 1, 1, 1)),
        ("GOAL", ("dark brown", "red", "ten"), 4 / 5, (1, 1, 0.5, 1)),
        ("GOAL", (), 3 / 5, (1, 1, 0, 1)),
        ("DEAR", RIGHT, 4 / 5, (1, 1, 1, 0)),
        ("ATCAP", RIGHT, 1, (1, 1, 1, 1)),
        ("PLAIN", RIGHT, 3 / 5, (1, 0, 1, 1)),
        ("INTEXT", RIGHT, 1, (1, 1, 1, 1)),
        ("FUZZY", RIGHT, 4 / 5, (1, 0.5, 1, 1)),
        ("THREE", RIGHT, 1, (1, 1, 1, 1)),
        ("TWO", ("ten",), 0.5 * 4 / 5, (0.5, 1, 0.5, 1)),
        ("QUERY", RIGHT, 1, (1, 1, 1, 1)),
        ("PATH", RIGHT, 1, (1, 1, 1, 1)),
        ("ONE", RIGHT, 0.1, (0.1, 1, 1, 1)),
        ("NONE", RIGHT, 0, (0, 1, 1, 1)),
    ],
)
def test_a_purchase_scores_by_the_formula(boots, asin, options, reward, parts):
    outcome = buy(boots(), asin, options, "boots hose")
    assert (outcome.reward, outcome.done, outcome.success) == (pytest.approx(reward), True, reward == 1)
    wanted = dict(zip(("r_type", "r_att", "r_option", "r_price"), parts, strict=True))
    assert outcome.metrics == wanted | {"success_purchase": 1, "success_find": reward == 1, "end_of_page": 0}


@pytest.mark.parametrize(("query", "reward"), [("boots", 1), ("other", 0.5)])
def test_a_goal_with_no_nouns_and_no_options(boots, query, reward):
    wish = {"X": {"instruction": "Boots", "instruction_attributes": ["non slip"]}}
    game = boots()
    game.goal = Goal(parse_catalogue([record("X", "X-200", query=query)], wish, "", "")[0], {}, 30)
    outcome = buy(game, "GOAL", (), "acme")
    assert (outcome.reward, outcome.metrics["r_option"]) == (reward, 1)


def test_words():
    assert nouns("New 2-Pack of Men's Black USB3 Socks, socks") == ["pack", "men", "socks", "socks"]
    assert [plain_colour(option) for option in ("01-white | blue", "titanium")] == ["blue", "titanium"]


def test_links_lead_there_and_back(boots):
    game = boots()
    assert game.render().startswith("Instruction: [SEP] I want boots; color: dark brown; size: ten; price: at most $30")
    game.step("SEARCH[Hoses]")
    results = ["Page 1 (1 results in all)", "NONE", "Garden Hose for the Patio", "$20.00"]
    assert page(game) == results and labels(game) == ["back to search", "next >", "none"]
    game.step("search[tread]")  # Only the first bullet is indexed.
    assert labels(game) == ["back to search"]
    for action in ("search[warm]", "click[intext]", "click[red]"):
        game.step(action)
    item = ["color", "dark brown", "brown | tan", "red", "size", "ten", TITLE, "Price: $20.00", "Chosen color: red"]
    details = {"description": ["Has Arch Support."], "features": ["Warm", "Non slip tread"], "reviews": ["No reviews"]}
    for label, shown in details.items():
        game.step(f"click[{label}]")
        assert page(game) == shown and not game.step("click[buy now]").valid
        game.step("click[< prev]")
        assert page(game) == item
    again = game.step("click[red]")
    assert again.valid and not again.effective
    game.step("click[< prev]"), game.step("click[intext]")
    assert page(game) == item[:-1]
    game.step("click[back to search]")
    assert page(game) == ["Search"]


def test_fifty_results_come_ten_to_a_page(boots):
    game, found = boots(), set()
    game.step("search[color]")
    for number in range(1, 6):
        found |= set(page(game)[1::3])
        assert len(found) == 10 * number and game.step("click[next >]").metrics["end_of_page"] == (number == 5)
    assert labels(game) == ["back to search", "< prev"]


@pytest.mark.parametrize("action", ["", "buy now", "click[buy now]", "click[goal]", "search[]", "look[boots]"])
def test_other_actions_do_nothing(boots, action):
    game = boots()
    before, outcome = game.render(), game.step(action)
    assert game.render() == before and not (outcome.valid or outcome.effective or outcome.done or outcome.reward)


@pytest.mark.parametrize("query", ["the", " ", "s", "?!", "√ 靴", "zzz"])
def test_a_search_may_find_nothing(boots, query):
    game = boots()
    assert game.step(f"search[{query}]").valid and page(game) == ["Page 1 (0 results in all)"]


def test_shoppers_on_many_threads_win_generated_goals():
    def shop(seed):
        game = WebShop(dataset="generated")
        game.reset(seed, validation=seed % 2 == 0)
        product = game.goal.product
        return buy(game, product.asin, game.goal.options.values(), product.title).reward, id(game._shop)

    with ThreadPoolExecutor(8) as threads:
        rewards, shops = zip(*threads.map(shop, range(200)), strict=True)
    assert set(rewards) == {1} and len(set(shops)) == 1


def test_splits_cover_every_combination_and_share_no_product():
    products = parse_catalogue(*generate_catalogue(), "", "")
    training, validation = ([goals.for_seed(n) for n in range(len(goals))] for goals in split_goals(products, ""))
    assert 1000 <= len(validation) < 1016 and len(training) > 1500
    assert not {goal.product.asin for goal in training} & {goal.product.asin for goal in validation}
    distinct = {(goal.product.asin, *goal.options.values()) for goal in training + validation}
    sizes = [[len(values) for values in product.options.values()] for product in products]
    assert len(distinct) == len(training + validation)
    assert 500 <= sum(first * second for first, second in sizes) - len(distinct) < 516
    assert {goal.price_cap - goal.product.price // 10 * 10 for goal in training} == {20, 30, 40}

    game = WebShop(dataset="generated")
    for is_validation, goals in ((False, training), (True, validation)):
        game.reset(len(goals) + 7, is_validation)
        assert game.goal == goals[7]


def test_the_published_files_oddities_are_read():
    records = [
        record("A", "a", pricing="", customization_options="", full_description=None),
        record("A", "a repeat"),
        record("nan", "no asin"),
        record("ELEVENCHARS", "a long asin"),
        record("B", "b", pricing="$5.50 - $1,000.00$7", customization_options={"Size": None}),
    ]
    first, second = parse_catalogue(records, {}, "", "")
    assert (first.title, first.price, first.options) == ("a", 100, {})
    assert second.price_range == (5.5, 1000) and 5.5 < second.price < 1000 and second.options == {}


@pytest.mark.parametrize(
    ("records", "instructions", "message"),
    [
        ({}, {}, "shuffle_1000.json must hold a list"),
        ([], [], "ins_v2_1000.json must hold an object"),
        ([record("A", "a"), 3], {}, "shuffle_1000.json: product number 2 has no asin"),
        ([{"asin": "A"}], {}, "shuffle_1000.json: product A: name must be text, but is missing"),
        ([record("A", 7)], {}, "shuffle_1000.json: product A: name must be text, but is 7"),
        ([record("A", "a", pricing="cheap")], {}, "shuffle_1000.json: product A: pricing"),
        ([record("A", "a", small_description=[1])], {}, "shuffle_1000.json: product A: small_description"),
        ([record("A", "a", customization_options={"Size": ["S"]})], {}, "json: product A: customization_options"),
        ([record("A", "a")], {"A": "text"}, "ins_v2_1000.json: product A must be an object"),
        ([record("A", "a")], {"A": {"instruction": "Buy"}}, "ins_v2_1000.json: product A: instruction_attributes"),
        (*generate_catalogue(100), r"ins_v2_1000.json gives too few goals: \d+, of 100 products"),
    ],
)
def test_bad_data_is_named(tmp_path, records, instructions, message):
    with pytest.raises(DataError, match=message):
        write(tmp_path, records, instructions).prepare()


def test_missing_and_broken_files(tmp_path):
    with pytest.raises(ConfigError, match=r"needs env_config\.data_dir.*dataset=generated needs no files"):
        WebShop().prepare()
    game = write(tmp_path, [], {})
    with pytest.raises(DataError, match=r"There is no .*items_shuffle\.json.*dataset=generated needs no files"):
        WebShop(dataset="full", data_dir=tmp_path).prepare()
    (tmp_path / FILES["small"][0]).write_text('[{"asin": ')
    with pytest.raises(DataError, match=r"items_shuffle_1000\.json cannot be read as JSON"):
        game.prepare()


def test_make_data_writes_the_generated_catalogue_and_overwrites_no_other(tmp_path, capsys):
    for _ in range(2):
        make_data.main([str(tmp_path)])
    written, generated = WebShop(data_dir=tmp_path), WebShop(dataset="generated")
    written.reset(5), generated.reset(5)
    assert written.goal == generated.goal
    for options, message in ((["--seed", "1"], "exists with other products"), (["--products", "9"], "too few goals")):
        with pytest.raises(SystemExit):
            make_data.main([str(tmp_path), *options])
        assert message in capsys.readouterr().err
