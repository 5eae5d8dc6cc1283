// The view of all images. Only one page of them is in the document, so that thousands stay quick.
// Users' text is only ever added as text nodes, so it cannot become markup.
const PAGE_SIZE = 20;
const previews = new Map(JSON.parse(document.getElementById("previews").textContent));

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Case and accents are ignored, so that "lauft" finds "Läuft".
function searchable(text) {
  return text.toLowerCase().normalize("NFKD").replace(/[\u0300-\u036f]/g, "");
}

function gain(image, system) {
  return image.scores[system] - image.scores[0];
}

function scoreText(image, system) {
  const score = image.scores[system].toFixed(1);
  if (system === 0) return score;
  const change = gain(image, system);
  return `${score} (${change < 0 ? "−" : "+"}${Math.abs(change).toFixed(1)})`;
}

function imageRow(image, { systems, lang }) {
  const list = element("dl", {});
  for (const source of image.sources) {
    list.append(element("dt", {}, "source"), element("dd", {}, source));
  }
  systems.forEach((name, system) => {
    list.append(
      element("dt", {}, name, element("span", {}, scoreText(image, system))),
      element("dd", { className: "written", lang, dir: "auto" }, image.captions[system]),
    );
  });
  list.append(element("dt", {}, "references"));
  for (const reference of image.references) {
    list.append(element("dd", { className: "reference", lang, dir: "auto" }, reference));
  }
  const row = element("article", { className: "row" });
  if (previews.has(image.id)) row.append(element("img", { src: previews.get(image.id), alt: "" }));
  row.append(element("div", {}, element("p", { className: "id" }, image.id), list));
  return row;
}

function sortKeys({ systems, metric }) {
  const scores = systems.map((name, n) => [`${metric} of ${name}`, (image) => image.scores[n]]);
  const gains = systems.map((name, n) => [`gain of ${name}`, (image) => gain(image, n)]);
  return [["the data's order", null], ...scores, ...gains.slice(1)];
}

function setUp(browser) {
  const part = (selector) => browser.querySelector(selector);
  const data = JSON.parse(part("script").textContent);
  const keys = sortKeys(data);
  for (const image of data.images) {
    const texts = [image.id, ...image.captions, ...image.references, ...image.sources];
    image.text = searchable(texts.join("\n"));
  }
  let found = [];

  function show(first) {
    const shown = found.slice(first, first + PAGE_SIZE);
    part(".rows").replaceChildren(...shown.map((image) => imageRow(image, data)));
    part("output").textContent = shown.length
      ? `${first + 1}–${first + shown.length} of ${found.length}`
      : "No image matches";
    part(".previous").disabled = first === 0;
    part(".previous").onclick = () => show(first - PAGE_SIZE);
    part(".next").disabled = first + PAGE_SIZE >= found.length;
    part(".next").onclick = () => show(first + PAGE_SIZE);
  }

  function update() {
    const words = searchable(part("input").value).split(/\s+/);
    const [, key] = keys[part(".key").selectedIndex];
    const direction = Number(part(".direction").value);
    found = data.images.filter((image) => words.every((word) => image.text.includes(word)));
    if (key) found.sort((one, other) => direction * (key(one) - key(other)));
    part(".direction").disabled = !key;
    show(0);
  }

  part(".key").append(...keys.map(([label]) => element("option", {}, label)));
  part(".tools").addEventListener("input", update);
  update();
}
document.querySelectorAll(".browser").forEach(setUp);
