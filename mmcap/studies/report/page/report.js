// A word's weights are in the order of its card's targets. The largest is drawn at full strength.
function choose(event) {
  const word = event.target.closest("[data-weights]");
  if (!word) return;
  const card = word.closest(".attention");
  const weights = word.dataset.weights.split(" ").map(Number);
  const largest = Math.max(...weights) || 1;
  card.querySelectorAll("button").forEach((one) => one.classList.toggle("chosen", one === word));
  card.querySelectorAll(".target").forEach((target, place) => {
    target.style.setProperty("--weight", weights[place] / largest);
    target.title = `${Math.round(100 * weights[place])}%`;
  });
}
for (const kind of ["mouseover", "focusin"]) document.addEventListener(kind, choose);
